data {
  int N;
  array[N] int group;
  vector[N] x;
  vector[N] y;
}
parameters {
  vector[2] mu;
  vector<lower=0>[2] tau;
  real<lower=0> sigma;
  vector[500] za;
  vector[500] zb;
}
model {
  mu ~ normal(0, 5);
  tau ~ normal(0, 2);
  sigma ~ normal(0, 2);
  za ~ std_normal();
  zb ~ std_normal();
  vector[500] a = mu[1] + tau[1] * za;
  vector[500] b = mu[2] + tau[2] * zb;
  y ~ normal(a[group] + b[group] .* x, sigma);
}
