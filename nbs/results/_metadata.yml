execute: {echo: false}
