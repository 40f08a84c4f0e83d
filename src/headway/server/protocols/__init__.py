"""Each API as a thin adapter. Those that hold a conversation all become a `ChatBody`."""
