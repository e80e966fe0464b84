"""What a sample is: fields, filters, records and batches. Imports no other folder."""
