"""`--poison`: what some images of a batch can do to the others."""
