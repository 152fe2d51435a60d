env: alicebob
env_args:
  map_name: 233-0
