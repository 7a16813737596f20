from protomotions_eval.cli import main

raise SystemExit(main())
