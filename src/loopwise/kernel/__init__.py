"""The tensor language that operators lower to, the loop IR under it, and `Program`."""
