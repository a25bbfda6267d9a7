"""The requests that --eagle3-record keeps: their files, and the thread that writes them."""
