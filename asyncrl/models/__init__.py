"""Networks and actors: encoders, recurrent cores, action distributions and normalizers."""
