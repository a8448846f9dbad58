"""Loads a classifier and its data (`ModelAndData`), and puts it under a defence (`DefendedModel`)."""
