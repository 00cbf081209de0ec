data {
  int N;
  vector[N] y;
  vector[N] sigma;
}
parameters {
  vector[N] z;
  real mu;
  real<lower=0> tau;
}
model {
  z ~ std_normal();
  mu ~ normal(0, 5);
  tau ~ cauchy(0, 5);
  y ~ normal(mu + tau * z, sigma);
}
