"""What is listed: folders, lists and data sets into files and labels. Nothing here opens an image."""
