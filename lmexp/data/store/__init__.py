"""The token store: how records become one, where it is cached, and how it is read."""
