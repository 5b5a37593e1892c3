"""A contest: every entrant is tuned alike, and then all are judged on fresh seeds."""
