"""Running a reference in fp64 one step at a time, so that each step can be watched, rounded or changed."""
