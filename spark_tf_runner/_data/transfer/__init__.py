"""Getting a DataFrame's rows from Spark to the disks of the ranks."""
