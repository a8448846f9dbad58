"""`--curve`: accuracy against eps, from each image's smallest breaking eps."""
