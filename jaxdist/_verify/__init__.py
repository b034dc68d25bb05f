"""`verify`: one real step, compared with one device."""
