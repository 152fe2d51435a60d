env: alicebob
env_args:
  series: "233" # or "344"
