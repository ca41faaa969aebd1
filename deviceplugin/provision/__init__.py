"""What it takes to bring a card to its rule under `cards`. It writes nothing itself."""
