"""What turns a picture or a sound into the decoder's embeddings."""
