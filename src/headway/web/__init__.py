"""Results as people read them: tables, notes and charts."""
