"""The operations on tables: lookups, writes, retrieval, resizing and inspection."""
