data {
  int N;
  int K;
  matrix[N, K] x;
  array[N] int y;
}
parameters {
  real alpha;
  vector[K] z;
  vector<lower=0>[K] local;
  real<lower=0> overall;
}
model {
  alpha ~ normal(0, 2);
  z ~ std_normal();
  local ~ std_normal();
  overall ~ std_normal();
  y ~ bernoulli_logit_glm(x, alpha, overall * z .* local);
}
