"""Raw data -> stores that know their sizes."""
