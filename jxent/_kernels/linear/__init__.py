"""Row statistics of `hidden @ kernel + bias`, in chunks that never hold all the logits."""
