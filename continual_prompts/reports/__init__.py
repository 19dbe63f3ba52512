"""Tables, HTML pages and plots."""
