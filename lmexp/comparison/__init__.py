"""From run folders to an answer: which setting is best, and how sure that is."""
