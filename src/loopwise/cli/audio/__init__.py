"""Recordings through waveform models, for `loopwise run`."""
