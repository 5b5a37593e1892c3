"""An HTTP server that speaks OpenAI's protocol, and its chat page."""
