"""LDA, matrix factorisation and MMSB."""
