data {
  int N;
  vector[N] y;
  real sigma1;
}
parameters {
  real mu;
  real<lower=0> alpha0;
  real<lower=0, upper=1> alpha1;
  real<lower=0, upper=1> share;
}
model {
  real beta1 = share * (1 - alpha1);
  vector[N] variances;
  variances[1] = square(sigma1);
  for (t in 2:N) {
    variances[t] = alpha0 + alpha1 * square(y[t - 1] - mu) + beta1 * variances[t - 1];
  }
  target += log1m(alpha1);
  y ~ normal(mu, sqrt(variances));
}
