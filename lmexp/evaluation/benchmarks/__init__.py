"""Questions with right answers: lm-eval's, or the user's own."""
