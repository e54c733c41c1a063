"""Running a kernel for many programs at once, to get its tile programs. It knows no kernel syntax."""
