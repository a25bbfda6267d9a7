"""Makes a step's several tokens reach a client as a plain server's single ones would."""
