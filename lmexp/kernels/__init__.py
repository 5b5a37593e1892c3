"""Hand-tuned routines, by device, each beside the plain computation that it must equal."""
