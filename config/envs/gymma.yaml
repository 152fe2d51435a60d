# A Gymnasium, PettingZoo or PyMARL environment. Any other key of env_args goes to its constructor.
env: gymma
env_args:
  key: null # such as lbforaging:Foraging-8x8-2p-2f-v3, pz-mpe-simple-spread-v4 or my_module:MyEnv
