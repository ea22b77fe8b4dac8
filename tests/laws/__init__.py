"""Five laws that hold for any options, tested on generated worlds whose weakness is planted."""
