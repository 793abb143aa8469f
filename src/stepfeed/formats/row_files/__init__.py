"""TFRecord and `.npz` files, and folders of them that actors keep writing to."""
