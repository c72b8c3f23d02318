"""Where calls leave a domain and enter one."""
