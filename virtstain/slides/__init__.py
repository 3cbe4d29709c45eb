"""Reading and writing slides, tissue masks and generated samples."""
