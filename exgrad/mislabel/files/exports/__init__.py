"""What annotation tools and data set hubs make of a table."""
