"""The passes. Each takes a Program, edits it and says whether it changed anything."""
