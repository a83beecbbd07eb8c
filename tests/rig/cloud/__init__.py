"""Simulated EC2: moto, taught what AWS refuses, with a real sshd behind each instance."""
