"""Caltech-UCSD Birds-200-2011 (Wah et al., 2011), with the concepts of Koh et al. (2020)."""
