"""Address against time: counting the cells, laying out rows, and drawing them as text or HTML."""
