"""What only a GPU needs: cuBLAS products, fused kernels, and the card's memory."""
