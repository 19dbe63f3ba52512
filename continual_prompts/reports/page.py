"""The frame of an HTML page that needs no other file and runs no script."""

from html import escape


def page(title: str, style: str, body: str) -> bytes:
    """`title` is text, and `body` is HTML."""
    text = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<link rel="icon" href="data:,">
<title>{escape(title)}</title>
<style>{style}</style>
<h1>{escape(title)}</h1>
{body}</html>
"""
    return text.encode(errors="backslashreplace")  # a file's name need not be UTF-8
