"""What watches the server from outside its interpreter. These processes import little, and never torch."""
