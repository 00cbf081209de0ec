data {
  matrix[100, 100] whitener;
}
parameters {
  vector[100] x;
}
model {
  target += -0.5 * dot_self(whitener * x);
}
