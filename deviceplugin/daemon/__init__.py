"""The process: one loop that joins the other packages."""
