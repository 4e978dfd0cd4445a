"""`fleetserve up`: a private Ray on this machine, behind HAProxy."""
