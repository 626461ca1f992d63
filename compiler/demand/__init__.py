"""Computes only what is read: the rows that a slice or a gather keeps, and the live positions of a padded batch."""
