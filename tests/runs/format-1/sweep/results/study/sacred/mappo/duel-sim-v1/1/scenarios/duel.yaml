limit: 12
allies: [{unit: marine, count: 2}]
enemies: [{unit: marine, count: 2}]
