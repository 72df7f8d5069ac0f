"""`--tasks kl`: the two models side by side, a layer at a time."""
