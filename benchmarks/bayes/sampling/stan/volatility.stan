data {
  int N;
  vector[N] y;
}
parameters {
  real start;
  real<lower=0> step;
  vector[N] z;
}
model {
  start ~ normal(0, 2);
  step ~ normal(0, 0.5);
  z ~ std_normal();
  y ~ normal(0, exp(start + step * cumulative_sum(z)));
}
